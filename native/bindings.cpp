// The Python module `_native`. Every size is checked here, before a pointer is kept.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "division.h"
#include "packing.h"
#include "self_check.h"
#include "transformer.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace firstword {
namespace {

template <class T>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu>;

// Finds a model's arrays by name in a dictionary, which must outlive the model.
struct Weights {
    nb::dict arrays;
    std::map<std::string, Format> formats;

    template <class T>
    T* optional(const std::string& name, size_t size) const {
        if (!arrays.contains(name.c_str())) return nullptr;
        const auto array = nb::cast<Array<T>>(arrays[name.c_str()], /*convert=*/false);
        if (array.size() != size) throw std::invalid_argument(name + " has the wrong size");
        return array.data();
    }

    template <class T>
    T* required(const std::string& name, size_t size) const {
        if (T* data = optional<T>(name, size)) return data;
        throw std::invalid_argument(name + " is missing");
    }

    Matrix matrix(const std::string& name, int rows, int columns) const {
        const Format format = formats.at(name);
        const int inputs = round_up(columns, kGroupSize);
        const bool floats = format == Format::kF32;
        if (format == Format::kQ8Rows && columns > kMostColumns) {
            throw std::invalid_argument(name + " has too many columns for its format");
        }
        return {format,
                rows,
                columns,
                reinterpret_cast<const std::byte*>(
                    required<const uint8_t>(name, packed_bytes(format, rows, columns))),
                floats ? nullptr : required<const float>(name + ".balance", inputs),
                optional<const float>(name + ".bias", round_up(rows, kPanelRows)),
                floats ? nullptr : optional<float>(name + ".energy", inputs)};
    }
};

Layer read_layer(const Weights& weights, const std::string& prefix, const Shape& shape,
                 int mlp_size, int rotary, int window) {
    const int hidden = shape.hidden_size, head = shape.head_size;
    const auto gains = [&](const char* name, int size) {
        return weights.optional<const float>(prefix + name, size);
    };
    const Layer layer = {
        .attention_norm = weights.required<const float>(prefix + "attention_norm", hidden),
        .query_key =
            weights.matrix(prefix + "query_key", (shape.heads + shape.kv_heads) * head, hidden),
        .value = weights.matrix(prefix + "value", shape.kv_heads * head, hidden),
        .query_norm = gains("query_norm", head),
        .key_norm = gains("key_norm", head),
        .rotary = rotary,
        .window = window,
        .attention_output = weights.matrix(prefix + "attention_output", hidden, shape.heads * head),
        .attention_output_norm = gains("attention_output_norm", hidden),
        .mlp_norm = weights.required<const float>(prefix + "mlp_norm", hidden),
        .gate_up = weights.matrix(prefix + "gate_up", 2 * round_up(mlp_size, kPanelRows), hidden),
        .down = weights.matrix(prefix + "down", hidden, mlp_size),
        .mlp_output_norm = gains("mlp_output_norm", hidden),
    };
    if (input_group_bytes(layer.query_key.format) != input_group_bytes(layer.value.format)) {
        throw std::invalid_argument("queries and values must read the same kind of input");
    }
    return layer;
}

Model read_model(const Weights& weights, const Shape& shape, int mlp_size, int vocabulary,
                 const std::vector<Rotary>& rotaries,
                 const std::vector<std::pair<int, int>>& layers) {
    const auto within = [](long size, long most) { return size > 0 && size <= most; };
    bool valid = within(shape.hidden_size, 1 << 20) && within(mlp_size, 1 << 20) &&
                 within(vocabulary, 1 << 24) && within(shape.head_size, kLargestHead) &&
                 within(shape.kv_heads, 1 << 10) && shape.heads % shape.kv_heads == 0 &&
                 within(shape.group(), kMostQueries) && !layers.empty() &&
                 (shape.kv_bits == 8 || shape.kv_bits == 16);
    for (const Rotary& rotary : rotaries)
        valid &= 2 * std::ssize(rotary.frequencies) <= shape.head_size;
    for (const auto& [rotary, window] : layers)
        valid &= size_t(rotary) < rotaries.size() && window > 0;
    if (!valid) throw std::invalid_argument("the model's shape is outside what the kernels take");

    const char* embedding = weights.arrays.contains("embedding") ? "embedding" : "head";
    if (weights.formats.at(embedding) == Format::kQ4)
        throw std::invalid_argument("embeddings need 8 bits");
    Model model = {shape,
                   rotaries,
                   {},
                   weights.required<const float>("final_norm", shape.hidden_size),
                   weights.matrix(embedding, vocabulary, shape.hidden_size),
                   weights.matrix("head", vocabulary, shape.hidden_size)};
    for (const auto& [rotary, window] : layers) {
        const std::string prefix = "layers." + std::to_string(model.layers.size()) + ".";
        model.layers.push_back(read_layer(weights, prefix, shape, mlp_size, rotary, window));
    }
    return model;
}

const Kernels& kernels_named(const std::string& name) {
    for (const Kernels* kernels : available_kernels()) {
        if (name == kernels->name) return *kernels;
    }
    throw std::invalid_argument("this CPU cannot run the " + name + " kernels");
}

struct Flag {
    std::atomic<bool> raised{false};
};

// Keeps a resumed segment's residuals alive.
struct BoundSegment {
    Segment segment;
    std::optional<Array<const float>> residuals;
};

using SampleTuple = std::tuple<int, float, std::vector<std::pair<int, float>>>;

std::pair<int, std::vector<SampleTuple>> run(Transformer& transformer,
                                             const std::vector<BoundSegment>& bound,
                                             const std::vector<Draw>& draws, const Flag* interrupt,
                                             std::optional<Array<float>> logits,
                                             std::optional<Array<float>> residuals) {
    const Model& model = transformer.model();
    const auto data_of = [](const auto& array, size_t rows, size_t width) {
        if (array && array->size() != rows * width) {
            throw std::invalid_argument("an array does not match the step");
        }
        return array ? array->data() : nullptr;
    };
    std::vector<Segment> segments;
    size_t tokens = 0;
    for (const auto& [segment, resumed] : bound) {
        segments.push_back(segment);
        segments.back().residuals = data_of(resumed, segment.length(), model.shape.hidden_size);
        tokens += segment.length();
    }
    const Step step = {segments, draws, interrupt ? &interrupt->raised : nullptr,
                       data_of(logits, draws.size(), model.head.rows),
                       data_of(residuals, tokens, model.shape.hidden_size)};
    nb::gil_scoped_release released;
    const auto [layers_done, samples] = transformer.run(step);
    std::vector<SampleTuple> tuples;
    for (const Sample& s : samples) tuples.emplace_back(s.token, s.logprob, s.top_logprobs);
    return {layers_done, tuples};
}

void bind_records(nb::module_& module) {
    nb::enum_<Format>(module, "Format")
        .value("f32", Format::kF32)
        .value("q8", Format::kQ8)
        .value("q4", Format::kQ4)
        .value("q8_rows", Format::kQ8Rows);
    nb::enum_<Activation>(module, "Activation")
        .value("silu", Activation::kSilu)
        .value("gelu_tanh", Activation::kGeluTanh);
    nb::class_<Shape>(module, "Shape")
        .def(nb::init<int, int, int, int, float, float, float, Activation, int>())
        .def("page_bytes", &Shape::page_bytes);
    nb::class_<Rotary>(module, "Rotary").def(nb::init<std::vector<float>, float>());
    nb::class_<BoundSegment>(module, "Segment")
        .def(
            "__init__",
            [](BoundSegment* self, int start, std::vector<int> tokens, std::vector<int> pages,
               int outputs, int layers_done, std::optional<Array<const float>> residuals) {
                new (self) BoundSegment{
                    {start, std::move(tokens), std::move(pages), outputs, layers_done}, residuals};
            },
            "start"_a, "tokens"_a, "pages"_a, "outputs"_a, "layers_done"_a = 0,
            "residuals"_a = nb::none());
    nb::class_<Draw>(module, "Draw")
        .def(nb::init<>())
        .def_rw("key", &Draw::key)
        .def_rw("temperature", &Draw::temperature)
        .def_rw("top_p", &Draw::top_p)
        .def_rw("min_p", &Draw::min_p)
        .def_rw("top_k", &Draw::top_k)
        .def_rw("adjustments", &Draw::adjustments)
        .def_rw("repeated", &Draw::repeated)
        .def_rw("repetition_penalty", &Draw::repetition_penalty)
        .def_rw("given", &Draw::given)
        .def_rw("top_logprobs", &Draw::top_logprobs)
        .def("set_mask", [](Draw& draw, nb::bytes bits) {
            draw.mask.resize(bits.size() / 4);
            std::memcpy(draw.mask.data(), bits.data(), draw.mask.size() * 4);
        });
    nb::class_<Flag>(module, "Flag").def(nb::init<>()).def("set", [](Flag& flag, bool raised) {
        flag.raised = raised;
    });
}

void bind_packing(nb::module_& module) {
    module.attr("PANEL_ROWS") = kPanelRows;
    module.attr("MOST_ROW_COLUMNS") = kMostColumns;
    module.attr("GROUP_SIZE") = kGroupSize;
    module.def("packed_bytes", packed_bytes);
    module.def("pack", [](Format format, Array<const float> weights, Array<uint8_t> tiles,
                          ThreadPool& pool) {
        if (weights.ndim() != 2 ||
            tiles.size() != packed_bytes(format, weights.shape(0), weights.shape(1))) {
            throw std::invalid_argument("the tiles do not match the weights");
        }
        nb::gil_scoped_release released;
        pack(format, weights.data(), weights.shape(0), weights.shape(1), tiles.data(), pool);
    });
}

void bind_transformer(nb::module_& module) {
    module.attr("PAGE_TOKENS") = kPageTokens;
    module.def("instruction_sets", [] {
        std::vector<std::string> names;
        for (const Kernels* kernels : available_kernels()) names.emplace_back(kernels->name);
        return names;
    });
    module.def("passes_self_check",
               [](const std::string& name) { return passes_self_check(kernels_named(name)); });
    module.def("q8_format", [](const std::string& name) { return kernels_named(name).q8_format; });
    nb::class_<ThreadPool>(module, "ThreadPool").def("__init__", [](ThreadPool* self, int threads) {
        new (self) ThreadPool(std::max(1, threads));
    });
    nb::class_<Transformer>(module, "Transformer")
        .def(
            "__init__",
            [](Transformer* self, nb::dict arrays, Array<uint8_t> kv_pool, ThreadPool& pool,
               std::map<std::string, Format> formats, const Shape& shape, int mlp_size,
               int vocabulary, const std::vector<Rotary>& rotaries,
               const std::vector<std::pair<int, int>>& layers, const std::string& instruction_set) {
                const Kernels& kernels = kernels_named(instruction_set);
                for (const auto& [name, format] : formats) {
                    if (format == Format::kQ8Rows && kernels.q8_format != format) {
                        throw std::invalid_argument(name + " was packed for other kernels");
                    }
                }
                new (self) Transformer(
                    read_model({arrays, formats}, shape, mlp_size, vocabulary, rotaries, layers),
                    std::as_writable_bytes(std::span(kv_pool.data(), kv_pool.size())), kernels,
                    pool);
            },
            "arrays"_a, "kv_pool"_a.noconvert(), "pool"_a, "formats"_a, "shape"_a, "mlp_size"_a,
            "vocabulary"_a, "rotaries"_a, "layers"_a, "instruction_set"_a, nb::keep_alive<1, 2>(),
            nb::keep_alive<1, 3>(), nb::keep_alive<1, 4>())
        .def("run", run, "segments"_a, "draws"_a, "interrupt"_a = nb::none(),
             "logits"_a.noconvert() = nb::none(), "residuals"_a.noconvert() = nb::none());
}

}  // namespace
}  // namespace firstword

NB_MODULE(_native, module) {
    nb::set_leak_warnings(false);  // an engine may still be open when the interpreter exits
    firstword::bind_records(module);
    firstword::bind_packing(module);
    firstword::bind_transformer(module);
}
