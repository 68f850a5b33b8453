# From the repository's root:
#   docker build -f cluster/Dockerfile --build-arg DEVICE=cpu -t raytune-vlm:cpu .
#   docker build -f cluster/Dockerfile --build-arg DEVICE=gpu -t raytune-vlm:gpu .
# Both have the same Python and, through constraints.txt, the same Ray, as the nodes of one cluster must.
ARG DEVICE=gpu

FROM ubuntu:24.04 AS base-cpu
# With the CUDA compiler, which DeepSpeed needs for CPU Adam on a GPU node.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04 AS base-gpu

FROM base-${DEVICE}
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates g++ python3-dev python3-venv wget \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv \
    && useradd --create-home --uid 1001 ray \
    && echo '{}' > /home/ray/ray_bootstrap_config.yaml
# That file keeps Ray's head from asking the cloud metadata addresses where it is running.
ENV PATH=/opt/venv/bin:$PATH RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:1 \
    MLFLOW_DISABLE_TELEMETRY=true HF_HUB_DISABLE_TELEMETRY=1
WORKDIR /opt/raytune_vlm
COPY pyproject.toml constraints.txt README.md ./
COPY raytune_vlm raytune_vlm
COPY pipelines pipelines
# KubeRay starts Ray in a login shell, which sets PATH anew.
RUN pip install --no-cache-dir -c constraints.txt \
        '.[s3,json,pdf,video,graph,smiles,sql,lmdb,browser,tensorboard,wandb,liger]' \
    && echo 'export PATH=/opt/venv/bin:$PATH' > /etc/profile.d/venv.sh
USER 1001
