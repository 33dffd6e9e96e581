"""Options of other servers and dialects. One that would change a reply is obeyed or refused."""

from collections.abc import Mapping
from typing import Any

from firstword.errors import InvalidRequest
from firstword.serving.server.bodies import Json

# Names for the same option. A request's own is the first of each that it has as a field.
_SYNONYMS = (
    "max_tokens max_completion_tokens max_output_tokens max_new_tokens n_predict num_predict",
    "min_tokens min_new_tokens",
    "stop stop_sequences",
    "seed random_seed sampling_seed",
    "n n_cmpl",
    "repetition_penalty repeat_penalty",
    "thinking_token_budget thinking_budget thinking_budget_tokens reasoning_budget_tokens",
    "enable_thinking think",
    "chat_template_kwargs chat_template_args",
)
_UNSET: tuple[Any, ...] = (-1, "", [], {})  # Such a value gives way to that of another name.
_WRAPPERS = ("options", "sampling_params", "extra_body")


def _refused(advice: str, names: str = "", **neutral: tuple[Any, ...]) -> dict[str, Any]:
    """`names` ask for nothing while they are false, zero or empty. The others list their values."""
    nothing: tuple[Any, ...] = (False, "", [], {})
    values = dict.fromkeys(names.split(), nothing) | neutral
    return {name: (advice, passing) for name, passing in values.items()}


# For each: the way out, and the values that ask for what happens anyway.
_REFUSED: Mapping[str, tuple[str, tuple[Any, ...]]] = {
    **_refused(
        "Use response_format.",
        "guided_json guided_regex guided_choice guided_grammar guided_whitespace_pattern grammar "
        "structured_outputs structural_tag regex ebnf format",
        json_schema=(False, ""),
    ),
    **_refused("Use logit_bias.", "allowed_token_ids bad_words bad_words_token_ids banned_strings"),
    **_refused(
        "Sample with temperature, top_p, top_k, min_p and the penalties.",
        "mirostat mirostat_mode dynatemp_range dry_multiplier xtc_probability top_a epsilon_cutoff "
        "eta_cutoff smoothing_factor no_repeat_ngram_size penalty_alpha logits_processors "
        "custom_logit_processor custom_params vllm_xargs repetition_detection token_healing",
        **dict.fromkeys(("typical_p", "typ_p", "tfs_z", "tfs"), (1,)),
        **dict.fromkeys(("top_n_sigma", "adaptive_target"), (-1, -0.01, 0)),
    ),
    **_refused("Use n.", "use_beam_search", num_beams=(1,)),
    **_refused("Send a request for each reply.", n=(1,)),
    **_refused("Use n and logprobs.", best_of=(0, 1)),
    **_refused(
        "Use logprobs, on /v1/chat/completions or /v1/completions.",
        "logprobs top_logprobs n_probs post_sampling_probs return_logprob logprob_token_ids",
    ),
    **_refused("Use echo and logprobs, on /v1/completions.", prompt_logprobs=(None,)),
    **_refused("Use /v1/completions.", "echo suffix raw"),
    **_refused(
        "Use prompt and suffix, on /v1/completions.", "input_prefix input_suffix input_extra"
    ),
    **_refused("Use /v1/chat/completions.", "tools", response_format=({"type": "text"},)),
    **_refused("Use /tokenize.", "return_token_ids return_tokens_as_token_ids return_tokens"),
    # True and -1 cut to the context: nothing of a prompt that fits, and any other is refused.
    **_refused("Shorten the prompt.", truncate=(False, True), truncate_prompt_tokens=(0, -1)),
    **_refused("Put it in the messages.", "system documents images safe_prompt"),
    **_refused("The model's own template makes the prompt.", "chat_template template"),
    **_refused(
        "Use stop, which is left out of the text.",
        "include_stop_str_in_output no_stop_trim stop_regex n_indent",
    ),
    **_refused("Use max_tokens.", "task_budget", t_max_predict_ms=(-1, 0)),
    **_refused(
        "Reasoning comes apart from the answer.",
        "reasoning_budget_message",
        **dict.fromkeys(("separate_reasoning", "stream_reasoning", "include_reasoning"), (True,)),
        reasoning_format=("auto", "deepseek", "parsed"),
    ),
    **_refused("Control tokens are left out of the text.", skip_special_tokens=(True,)),
    **_refused("Merge the adapter into the model.", "lora lora_path lora_request"),
    **_refused(
        "Leave it out.",
        "prompt_embeds return_hidden_states response_fields",
        parse_tool_calls=(True,),
    ),
}


def in_own_terms(given: Json, fields: Mapping[str, object]) -> Json:
    """Renames options to the request's `fields`. Raises InvalidRequest for those that it lacks."""
    given = {name: value for name, value in given.items() if value is not None}
    for name in _WRAPPERS:
        if isinstance(inner := given.get(name), dict):
            asked = in_own_terms(inner, fields)
            if missed := [key for key in asked if key in fields and asked[key] != given.get(key)]:
                raise _unsupported(name, f"Put {missed[0]} in the body itself.")
    _rename(given, fields)
    if given.get("do_sample") is False:
        given["temperature"] = 0
    if "best_of" not in fields and given.get("best_of") == given.get("n"):
        given.pop("best_of", None)
    if "suffix" in fields:  # A completion's prompt is always raw.
        given.pop("raw", None)
    for name in sorted(given.keys() & _REFUSED.keys() - fields.keys()):
        advice, neutral = _REFUSED[name]
        if given[name] not in neutral:
            raise _unsupported(name, advice)
    penalized = given.get("repetition_penalty", 1) != 1
    if penalized and given.get("repeat_last_n", -1) != -1:
        raise _unsupported("repeat_last_n", "The penalty covers all tokens so far, as with -1.")
    return given


def _rename(given: Json, fields: Mapping[str, object]) -> None:
    for name in ("thinking", "reasoning"):
        if isinstance(given.get(name), bool):
            given.setdefault("enable_thinking", given.pop(name))
    for names in map(str.split, _SYNONYMS):
        own = next((name for name in names if name in fields), None)
        for name in names:
            if own and name not in fields and name in given:
                value = given.pop(name)
                if own not in given or (given[own] in _UNSET and value not in _UNSET):
                    given[own] = value
                elif value not in (given[own], *_UNSET):
                    raise InvalidRequest(f"{name} and {own} differ. Send one.", param=name)


def _unsupported(name: str, advice: str) -> InvalidRequest:
    message = f"{name} is not supported. {advice}"
    return InvalidRequest(message, param=name, code="unsupported_parameter")
