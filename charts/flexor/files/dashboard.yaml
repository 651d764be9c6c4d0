# A Grafana dashboard. The chart turns it into JSON.
uid: flexor
title: Flexor
schemaVersion: 39
refresh: 30s
time: {from: now-6h, to: now}
templating:
  list:
    - {name: source, type: datasource, query: prometheus}
    - &variable
      name: namespace
      type: query
      datasource: &source {type: prometheus, uid: "${source}"}
      query: label_values(flexor_job_phase, job_namespace)
      refresh: 2
      multi: true
      includeAll: true
      allValue: .*
    - <<: *variable
      name: job
      query: label_values(flexor_job_phase{job_namespace=~"$namespace"}, job_name)
panels:
  - title: Jobs
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 0, w: 8, h: 8}
    fieldConfig: {defaults: {unit: none, min: 0}}
    targets:
      - refId: A
        expr: sum by (phase) (flexor_jobs)
        legendFormat: "{{phase}}"
  - title: Workers
    type: timeseries
    datasource: *source
    gridPos: {x: 8, "y": 0, w: 8, h: 8}
    fieldConfig: {defaults: {unit: none, min: 0}}
    targets:
      - refId: A
        expr: max by (job_namespace, job_name) (flexor_job_workers{job_namespace=~"$namespace", job_name=~"$job"})
        legendFormat: "{{job_namespace}}/{{job_name}}"
  - title: Steps a second
    type: timeseries
    datasource: *source
    gridPos: {x: 16, "y": 0, w: 8, h: 8}
    fieldConfig: {defaults: {unit: none, min: 0}}
    targets:
      - refId: A
        expr: 1 / max by (job_namespace, job_name) (flexor_job_step_seconds{job_namespace=~"$namespace", job_name=~"$job"})
        legendFormat: "{{job_namespace}}/{{job_name}}"
  - title: Goodput
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 8, w: 8, h: 8}
    fieldConfig: {defaults: {unit: percentunit, min: 0}}
    targets:
      - refId: A
        expr: max by (job_namespace, job_name) (flexor_job_goodput_ratio{job_namespace=~"$namespace", job_name=~"$job"})
        legendFormat: "{{job_namespace}}/{{job_name}}"
  - title: Progress
    type: timeseries
    datasource: *source
    gridPos: {x: 8, "y": 8, w: 8, h: 8}
    fieldConfig: {defaults: {unit: percentunit, min: 0}}
    targets:
      - refId: A
        expr: max by (job_namespace, job_name) (flexor_job_step{job_namespace=~"$namespace", job_name=~"$job"} / flexor_job_total_steps)
        legendFormat: "{{job_namespace}}/{{job_name}}"
  - title: Steps that are not in storage
    type: timeseries
    datasource: *source
    gridPos: {x: 16, "y": 8, w: 8, h: 8}
    fieldConfig: {defaults: {unit: none, min: 0}}
    targets:
      - refId: A
        expr: max by (job_namespace, job_name) (flexor_job_step{job_namespace=~"$namespace", job_name=~"$job"} - flexor_job_stored_step)
        legendFormat: "{{job_namespace}}/{{job_name}}"
  - title: Events in 5 minutes, all jobs
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 16, w: 8, h: 8}
    fieldConfig: {defaults: {unit: none, min: 0}}
    targets:
      - refId: A
        expr: sum by (reason) (increase(flexor_events_total[5m]))
        legendFormat: "{{reason}}"
  - title: Downtime in 5 minutes, all jobs
    type: timeseries
    datasource: *source
    gridPos: {x: 8, "y": 16, w: 8, h: 8}
    fieldConfig: {defaults: {unit: s, min: 0}}
    targets:
      - refId: A
        expr: sum(increase(flexor_downtime_seconds_sum[5m]))
        legendFormat: "downtime"
  - title: Reconciliations, 99th percentile
    type: timeseries
    datasource: *source
    gridPos: {x: 16, "y": 16, w: 8, h: 8}
    fieldConfig: {defaults: {unit: s, min: 0}}
    targets:
      - refId: A
        expr: histogram_quantile(0.99, sum by (le) (rate(flexor_reconcile_seconds_bucket[5m])))
        legendFormat: "p99"
