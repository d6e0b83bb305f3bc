# A server with `stallscope watch` beside it. See docs/install.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: llm
spec:
  selector:
    matchLabels:
      app: llm
  template:
    metadata:
      labels:
        app: llm
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      # The sidecar must see the server's processes.
      shareProcessNamespace: true
      containers:
        - name: server
          image: YOUR_SERVER_IMAGE
          command: [vllm, serve, YOUR_MODEL, --port, "8000"]
          ports:
            - name: http
              containerPort: 8000
          resources:
            limits:
              nvidia.com/gpu: 1
        # No probes: a sidecar that is not ready would take the server out of its Service.
        - name: stallscope
          image: YOUR_STALLSCOPE_IMAGE
          args: [watch, "http://127.0.0.1:8000", --prometheus, "0.0.0.0:9464", --max-disk-mb, "100"]
          workingDir: /runs
          ports:
            - name: stallscope
              containerPort: 9464
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            # For a server that runs as root or as any other user. If it runs as a user without
            # capabilities, give that user and its group here instead, and add none.
            runAsUser: 0
            capabilities:
              drop: [ALL]
              add: [SYS_PTRACE, DAC_READ_SEARCH]
          # No CPU limit: a throttled recorder misses samples.
          resources:
            requests:
              cpu: 100m
              memory: 256Mi
          volumeMounts:
            - name: runs
              mountPath: /runs
      volumes:
        # No sizeLimit, at which the whole pod would be evicted.
        - name: runs
          emptyDir: {}
