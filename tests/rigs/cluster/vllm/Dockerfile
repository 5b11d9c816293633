# Stands in for vLLM's official image. The engine rig's packages are too large to copy, so pods mount them at /engine.
ARG BASE_IMAGE
FROM ${BASE_IMAGE}
RUN apt-get update -qq && apt-get install -qq -y --no-install-recommends libgomp1 libnuma1 >/dev/null
# Unlike the official image it finds vLLM through PYTHONPATH, so no engine starts unless injection keeps that.
ARG RELEASE
ENV PYTHONPATH=/engine/releases/${RELEASE}:/engine/venv/lib/python3.11/site-packages
RUN printf '%s\n' '#!/usr/bin/python3' 'from vllm.entrypoints.cli.main import main' \
       'if __name__ == "__main__":' '    main()' >/usr/local/bin/vllm \
    && chmod +x /usr/local/bin/vllm
ENV VLLM_TARGET_DEVICE=cpu VLLM_CPU_OMP_THREADS_BIND=nobind TORCHDYNAMO_DISABLE=1 OMP_NUM_THREADS=1 \
    ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2 UCX_TLS=tcp,self,sm \
    HF_HUB_CACHE=/models HF_HUB_OFFLINE=1 VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 HF_HUB_DISABLE_TELEMETRY=1
ENTRYPOINT ["vllm", "serve"]
