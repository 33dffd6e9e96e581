"""llama.cpp's format: settings, tokenizer, template and weights in one file."""
