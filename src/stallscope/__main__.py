from stallscope.cli.main import main

main()
