# A worker on vLLM, for NVIDIA GPUs. The tag must be a release that the `vllm` extra allows.
FROM vllm/vllm-openai:v0.32.0

# Triton compiles at run time. The base has what it needs; a base that does not should fail here, and not on the GPU.
RUN command -v gcc && python3 -c 'import os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")'
# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --create-home jetfarm && install -d -o jetfarm /home/jetfarm/.cache
COPY . /usr/src/jetfarm
RUN uv pip install --system --no-cache '/usr/src/jetfarm[otel,vllm]'
# Compiled kernels lie beside the models, so that a restart finds both.
ENV HOME=/home/jetfarm TRITON_CACHE_DIR=/home/jetfarm/.cache/triton

USER 10001
WORKDIR /home/jetfarm
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=10s --start-period=30m CMD ["python3", "-c", \
    "import http.client as h; c = h.HTTPConnection('127.0.0.1:8000'); c.request('GET', '/readyz'); r = c.getresponse(); print(r.read().decode()); raise SystemExit(r.status != 200)"]
ENTRYPOINT ["jetfarm"]
