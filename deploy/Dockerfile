# In a checkout: docker build --file deploy/Dockerfile --tag stallscope .
FROM python:3.12-slim
COPY pyproject.toml README.md /source/
COPY src /source/src
RUN pip install --no-cache-dir /source && mkdir --mode 1777 /runs
WORKDIR /runs
ENTRYPOINT ["stallscope"]
