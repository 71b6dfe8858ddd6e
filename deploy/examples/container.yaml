# A container with a kept volume, a limit and a published port. It applies over services.yaml.
# The image is the lab's. On real servers, write `image: busybox`.
apiVersion: nodemesh.io/v1alpha1
kind: NodeService
metadata: {name: notes}
spec:
  cluster: demo
  image: registry.lab.test/busybox
  command: [sh, -c]
  args:
    - |
      echo "a container started on $NODEMESH_NODE at $(date)" >> /data/index.html
      exec httpd -f -p 80 -h /data
  volumes: [{name: data, mountPath: /data}]
  resources: {limits: {memory: 32Mi}}
  ports: [{name: http, port: 80, publish: 8000}]
