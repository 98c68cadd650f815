# The dispatcher, the ledger, the gateway, a provider's worker, and the operator's commands.
FROM python:3.12.12-slim-bookworm

RUN useradd --uid 10001 --create-home jetfarm
RUN python -m venv /opt/jetfarm
ENV PATH=/opt/jetfarm/bin:$PATH
COPY . /usr/src/jetfarm
RUN pip install --no-cache-dir '/usr/src/jetfarm[otel,server]'

USER 10001
WORKDIR /home/jetfarm
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=10s --start-period=1m CMD ["python", "-c", \
    "import http.client as h; c = h.HTTPConnection('127.0.0.1:8000'); c.request('GET', '/readyz'); r = c.getresponse(); print(r.read().decode()); raise SystemExit(r.status != 200)"]
ENTRYPOINT ["jetfarm"]
