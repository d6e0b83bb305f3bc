"""stallscope's own kernels for a small batch of gpt-oss on Hopper: experts, and dense layers."""
