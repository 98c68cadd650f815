# The Prometheus that KEDA asks. It keeps two days, and loses them with its pod.
apiVersion: apps/v1
kind: Deployment
metadata: {name: prometheus}
spec:
  replicas: 1
  selector:
    matchLabels: {app: prometheus}
  template:
    metadata:
      labels: {app: prometheus}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        fsGroup: 65534
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: prometheus
          image: prom/prometheus:v3.5.0
          args:
            - --config.file=/etc/prometheus/prometheus.yml
            - --storage.tsdb.path=/prometheus
            - --storage.tsdb.retention.time=2d
          ports: [{name: http, containerPort: 9090}]
          readinessProbe:
            httpGet: {path: /-/ready, port: http}
          resources:
            requests: {cpu: 100m, memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/prometheus, readOnly: true}
            - {name: metrics, mountPath: /prometheus}
      volumes:
        - {name: config, configMap: {name: prometheus}}
        - {name: metrics, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata: {name: prometheus}
spec:
  selector: {app: prometheus}
  ports: [{name: http, port: 9090, targetPort: http}]
---
# These give each role's name the addresses of all its pods, ready or not, as prometheus.yml expects.
apiVersion: v1
kind: Service
metadata: {name: dispatcher}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {role: dispatcher}
  ports: [{name: http, port: 8000, targetPort: http}]
---
apiVersion: v1
kind: Service
metadata: {name: ledger}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {role: ledger}
  ports: [{name: http, port: 8000, targetPort: http}]
---
apiVersion: v1
kind: Service
metadata: {name: gateway}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {role: gateway}
  ports: [{name: metrics, port: 9100}]
---
apiVersion: v1
kind: Service
metadata: {name: worker}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {role: worker}
  ports: [{name: http, port: 8000, targetPort: http}]
