# `kubectl apply -k docker`; see docs/deployment.md. It needs KEDA, NATS, Postgres, and a Secret named jetfarm.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: jetfarm

images:  # name your own registry and tag
  - {name: jetfarm-services, newName: registry.example.com/jetfarm-services, newTag: 0.1.0}
  - {name: jetfarm-worker-cpu, newName: registry.example.com/jetfarm-worker-cpu, newTag: 0.1.0}
  - {name: jetfarm-worker-vllm, newName: registry.example.com/jetfarm-worker-vllm, newTag: 0.1.0}

resources:
  - kubernetes/dispatcher.yaml
  - kubernetes/ledger.yaml
  - kubernetes/gateway.yaml
  - kubernetes/worker-cpu.yaml
  - kubernetes/worker-gpu.yaml
  - kubernetes/prometheus.yaml

configMapGenerator:
  - name: jetfarm
    files: [config/farm.toml]
    options: {disableNameSuffixHash: true}  # most changes apply without a restart
  - name: prometheus
    files: [prometheus/prometheus.yml, prometheus/alerts.yml]

patches:
  - path: kubernetes/every-role.yaml
    target: {kind: Deployment, labelSelector: role}
