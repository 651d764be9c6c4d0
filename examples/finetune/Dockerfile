# The user's own code and libraries, and nothing of Flexor's: the pod's agent supplies `import flexor`.
FROM python:3.12-slim
RUN pip install --no-cache-dir torch==2.11.0 transformers==5.17.0 accelerate
WORKDIR /app
COPY train.py examples/finetune/
