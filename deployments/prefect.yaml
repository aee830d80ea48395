# `podtune deploy` registers these with their pool, limits and automation; `prefect deploy --all` reads them too.
name: podtune

# Workers have podtune installed, so there is no code to fetch: this only picks the folder in which runs start.
pull:
  - deployments.home.enter: {}

definitions:
  pipeline: &pipeline
    name: default
    tags: [podtune]
    work_pool: &pool
      name: podtune
      work_queue_name: runs
      job_variables:
        env:
          PREFECT_FLOWS_HEARTBEAT_FREQUENCY: "60"
          TRANSFORMERS_NO_ADVISORY_WARNINGS: "1"

deployments:
  - {<<: *pipeline, entrypoint: flows.finetune.finetune, parameters: {recipe: quickstart}}
  - {<<: *pipeline, entrypoint: flows.retrain.retrain}
  - {<<: *pipeline, entrypoint: flows.sweep.sweep}
  - {<<: *pipeline, entrypoint: flows.chains.align}
  - {<<: *pipeline, entrypoint: flows.chains.rlhf}
  - {<<: *pipeline, entrypoint: flows.stages.convert_flow}
  - {<<: *pipeline, entrypoint: flows.stages.prepare_flow}
  - {<<: *pipeline, entrypoint: flows.stages.plan_flow}
  - {<<: *pipeline, entrypoint: flows.stages.bench_flow}
  - {<<: *pipeline, entrypoint: flows.stages.train_flow}
  - {<<: *pipeline, entrypoint: flows.stages.evaluate_flow}
  - {<<: *pipeline, entrypoint: flows.stages.export_flow}
  - {<<: *pipeline, entrypoint: flows.stages.publish_flow}
  - {<<: *pipeline, entrypoint: flows.generate.generate}

  # In a queue of its own, so that it never waits behind the runs that it cleans up after.
  - <<: *pipeline
    entrypoint: flows.reap.reap
    work_pool: {<<: *pool, work_queue_name: upkeep}
    schedules: [{slug: every-quarter-hour, cron: "*/15 * * * *"}]
