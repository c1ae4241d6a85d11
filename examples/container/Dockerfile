# A container image whose entry point is the worker, which keeps a Python Lambda handler running beside it.
# Unzip function-x86_64.zip from scripts/dist into this folder first.
FROM python:3.13-slim
WORKDIR /var/task
RUN pip install --no-cache-dir awslambdaric
COPY bootstrap /usr/local/bin/sfn-activity-worker
COPY app.py .
ENV WORKER_RUNTIME="python -m awslambdaric app.handler"
# Without a timeout, one call that hangs would hold up the queue until the invocation ends.
ENV WORKER_TASK_TIMEOUT_SECONDS=30
# One handler process runs by default. Processes share /tmp, so set WORKER_PROCESSES higher only if the handler
# keeps its files under TMPDIR.
# In Lambda the entry point serves invocations. On ECS, give the container the command `run`.
ENTRYPOINT ["sfn-activity-worker"]
