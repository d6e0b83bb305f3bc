"""Models in the layout of Hugging Face: a `config.json` and safetensors files."""
