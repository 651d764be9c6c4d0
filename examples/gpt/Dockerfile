# The user's own code and PyTorch, and nothing of Flexor's: the pod's agent supplies `import flexor`.
FROM python:3.12-slim
RUN pip install --no-cache-dir torch==2.11.0 numpy
WORKDIR /app
COPY model.py train.py train_loop.py train_strategy.py strategy.yaml examples/gpt/
