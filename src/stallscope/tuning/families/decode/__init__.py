"""stallscope's own kernel for a small batch of gpt-oss's experts on Hopper."""
