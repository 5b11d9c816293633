ARG BASE_IMAGE=python:3.11-slim-bookworm
FROM ${BASE_IMAGE}

ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1

# The pins are complete, so --no-deps is safe. It keeps NIXL from bringing torch and CUDA.
# NIXL's expert-parallel kernels are half of its wheel, and kvpool never loads them.
# Three of its UCX modules are proprietary, and an image that has them may not be passed on.
COPY requirements.txt /src/
RUN pip install --no-deps -r /src/requirements.txt \
    && cd "$(python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')" \
    && rm -rf nixl_ep* nixl_cu12.libs/ucx/libuct_ib_mlx5_*

COPY . /src
RUN pip install --no-deps /src

# A number, so that the kubelet can check runAsNonRoot.
USER 65532:65532
ENTRYPOINT ["kvpool"]
