# A worker on the torch engine.
FROM python:3.12.12-slim-bookworm

# The compiler builds the CPU kernels. It stays, since on a GPU Triton needs it and Python's headers at run time.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --create-home jetfarm && install -d -o jetfarm /home/jetfarm/.cache
RUN python -m venv /opt/jetfarm
ENV PATH=/opt/jetfarm/bin:$PATH

# PyPI's torch is a CUDA build of several GB. For a GPU, pass --build-arg TORCH_INDEX=https://pypi.org/simple.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-cache-dir --no-deps --index-url "$TORCH_INDEX" torch==2.13.0
COPY . /usr/src/jetfarm
RUN pip install --no-cache-dir '/usr/src/jetfarm[otel,torch]' torch==2.13.0
# An install succeeds without the kernels, and the worker would then be several times slower.
RUN python -P -c 'import importlib.util as u; assert u.find_spec("jetfarm.workers.engines.torch._kernels"), "no kernels"'

USER 10001
WORKDIR /home/jetfarm
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=10s --start-period=30m CMD ["python", "-c", \
    "import http.client as h; c = h.HTTPConnection('127.0.0.1:8000'); c.request('GET', '/readyz'); r = c.getresponse(); print(r.read().decode()); raise SystemExit(r.status != 200)"]
ENTRYPOINT ["jetfarm"]
