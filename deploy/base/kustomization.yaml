apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployment.yaml, service.yaml, availability.yaml]
labels:
  - pairs: {app.kubernetes.io/name: emeritus}
    includeSelectors: true
images:
  - name: emeritus
    newTag: cpu
configMapGenerator:
  - name: emeritus
    # Any flag of `emeritus serve`, such as EMERITUS_REPOSITORY=s3://bucket/models.
    literals: [EMERITUS_LOG_FORMAT=json, EMERITUS_DRAIN_S=25]
