# A fleet on an existing Ray cluster: `serve deploy serve.yaml`. docs/operations.md explains it.
# Checked against Serve's schema and warmroute's. It has not run on GPUs.
applications:
  - name: warmroute
    import_path: warmroute.cluster.serve_app:build
    # Clients call the routers' own port, on any node that has one, and not Serve's proxy.
    route_prefix: null
    # warmroute's configuration. Serve logs it, so name secrets by variables that every node has.
    args:
      region: main
      port: 8080
      routers: 2
      secret: $WARMROUTE_SECRET
      admin_key: $WARMROUTE_ADMIN_KEY
      store: $WARMROUTE_STORE
      tenants:
        - name: default
          keys: $WARMROUTE_API_KEY
      models:
        - model: Qwen/Qwen3-8B
          group: h100
          accelerator: H100
          workers: 2
        - model: Qwen/Qwen3-8B
          group: l40s
          accelerator: L40S
          workers: 1
          max_workers: 6
    deployments:
      - name: router
        # So that no node's loss takes two. Each is then replaced in place, while the others serve.
        max_replicas_per_node: 1
        max_surge_percent: 0
