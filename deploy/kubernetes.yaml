# Z-Image-Turbo in two pods of one GPU each. docs/server.md explains each choice, and the Secret that this needs.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: diptych
spec:
  replicas: 2
  serviceName: diptych
  podManagementPolicy: Parallel # both start at once; an update still replaces one at a time
  updateStrategy:
    type: RollingUpdate # a pod stops before its successor starts, so no spare GPU is needed
  minReadySeconds: 15 # the Service sends requests to the new pod before the next one stops
  volumeClaimTemplates:
    - metadata: {name: cache}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}
  selector:
    matchLabels: {app: diptych}
  template:
    metadata:
      labels: {app: diptych}
    spec:
      terminationGracePeriodSeconds: 150 # more than preStop and --drain-timeout together
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: diptych
          image: registry.example.com/diptych:0.2.0 # where you pushed the Dockerfile's image
          args: [Tongyi-MAI/Z-Image-Turbo, --drain-timeout, "120", --json-logs]
          env:
            - name: DIPTYCH_API_KEY
              valueFrom:
                secretKeyRef: {name: diptych, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits: {nvidia.com/gpu: 1}
          startupProbe: # the server answers here while the model is still loading
            httpGet: {path: /health/live, port: http}
            periodSeconds: 2
            failureThreshold: 90
          livenessProbe: # not /health: the server restarts failed workers itself
            httpGet: {path: /health/live, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            preStop: # keeps accepting requests until the Service has stopped sending them
              exec: {command: [sleep, "10"]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: diptych
spec:
  selector: {app: diptych}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: diptych
spec:
  maxUnavailable: 1 # when nodes are drained
  selector:
    matchLabels: {app: diptych}
