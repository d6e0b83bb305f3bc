"""The diagnosis of a load that stallscope sent."""
