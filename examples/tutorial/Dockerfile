# Dockerfile: your code and PyTorch. Flexor adds itself to the pod, `import flexor` included.
FROM python:3.12-slim
RUN pip install --no-cache-dir torch==2.11.0 numpy
WORKDIR /app
COPY train_loop.py .
