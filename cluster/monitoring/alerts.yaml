# Prometheus alert rules for warmroute. Each region is taken to be one scrape `job`.
groups:
  - name: warmroute
    rules:
      - alert: WarmrouteHitShareFell
        # Against the six hours that ended an hour ago, so that a fall does not soon become the norm.
        expr: |
          sum by (job, model) (rate(warmroute_cached_tokens_total[15m]))
            / sum by (job, model) (rate(warmroute_prompt_tokens_total[15m]))
          < 0.7 * (
            sum by (job, model) (rate(warmroute_cached_tokens_total[6h] offset 1h))
              / sum by (job, model) (rate(warmroute_prompt_tokens_total[6h] offset 1h))
            > 0.2
          )
          and sum by (job, model) (increase(warmroute_cache_requests_total[15m])) > 100
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The hit share of {{ $labels.model }} has fallen to {{ $value | humanizePercentage }}."
          description: See which reason has grown in warmroute_missed_tokens_total.

      - alert: WarmroutePromptsKeepChanging
        expr: |
          sum by (job, model, reason) (rate(warmroute_missed_tokens_total{reason=~".*_changed"}[15m]))
            / ignoring (reason) group_left sum by (job, model) (rate(warmroute_prompt_tokens_total[15m]))
          > 0.2
          and ignoring (reason) sum by (job, model) (increase(warmroute_cache_requests_total[15m])) > 100
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.reason }} costs {{ $labels.model }} {{ $value | humanizePercentage }} of its prompt tokens."
          description: A client changes the start of its prompts. Run `warmroute explain` on its log.

      - alert: WarmrouteCacheTooSmall
        expr: |
          sum by (job, model) (rate(warmroute_missed_tokens_total{reason="evicted"}[15m]))
            / sum by (job, model) (rate(warmroute_prompt_tokens_total[15m]))
          > 0.2
          and sum by (job, model) (increase(warmroute_cache_requests_total[15m])) > 100
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "Evictions cost {{ $labels.model }} {{ $value | humanizePercentage }} of its prompt tokens."
          description: Add workers, or give the engines more memory for their caches.

      - alert: WarmroutePredictionsDrifted
        expr: |
          sum by (job, model, worker) (rate(warmroute_exact_predictions_total[15m]))
            / sum by (job, model, worker) (rate(warmroute_predictions_total[15m]))
          < 0.7
          and sum by (job, model, worker) (increase(warmroute_predictions_total[15m])) > 50
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Only {{ $value | humanizePercentage }} of predictions are exact on {{ $labels.worker }}."
          description: Its KV events are not arriving, or it renders prompts otherwise than the router.

      - alert: WarmrouteNoWorker
        expr: sum by (job, model) (warmroute_worker_usable) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No worker can serve {{ $labels.model }}."
          description: Run `warmroute status`.

      - alert: WarmrouteWorkerOut
        expr: |
          (warmroute_worker_usable == 0 and warmroute_worker_draining == 0)
          or warmroute_worker_ejected == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} is down, or ejected as hung, failing or slow."
          description: Look at its engine's log.

      - alert: WarmrouteRequestsFail
        expr: |
          sum by (job, model) (rate(warmroute_requests_total{status=~"5.."}[5m]))
            / sum by (job, model) (rate(warmroute_requests_total[5m]))
          > 0.02
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.model }} fail."
          description: See warmroute_worker_failures_total, and the router's log.

      - alert: WarmrouteStreamsAreCut
        expr: sum by (job, model) (increase(warmroute_continuations_total{outcome="impossible"}[15m])) > 5
        labels: {severity: warning}
        annotations:
          summary: "Streams of {{ $labels.model }} break off and cannot go on elsewhere."
          description: Workers are dying in mid-reply. See warmroute_worker_failures_total.

      - alert: WarmrouteQueueIsLong
        expr: |
          histogram_quantile(0.95, sum by (job, model, le) (rate(warmroute_queue_wait_seconds_bucket[5m])))
          > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One request in 20 waits {{ $value | humanizeDuration }} for a worker of {{ $labels.model }}."
          description: The fleet is saturated. Add workers.

      - alert: WarmrouteRegionCutOff
        expr: warmroute_region_connected == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The region {{ $labels.region }} cannot be reached."
          description: Each side serves alone meanwhile. GET /status gives the cause.

      - alert: WarmrouteCertificateExpires
        expr: warmroute_region_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        labels: {severity: warning}
        annotations:
          summary: "The region's certificate expires in {{ $value | humanizeDuration }}."
          description: Other regions will then refuse it.
