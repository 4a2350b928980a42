# An engine's own image with kvcanary switched on. Its entry point and its arguments stay as they were.
#   docker build -f deploy/Dockerfile --build-arg ENGINE=vllm/vllm-openai:v0.36.0 -t guarded .
ARG ENGINE
FROM ${ENGINE}

# The doctor fails the build if this release of the engine lacks something that a check needs.
RUN --mount=type=bind,target=/src,rw python3 -m pip install --no-cache-dir /src && kvcanary doctor

# Mount a volume here, so that incidents outlive the container. The server may run as any user.
RUN mkdir -m 1777 /var/lib/kvcanary
ENV KVCANARY=log
ENV KVCANARY_EVENTS=/var/lib/kvcanary/events.jsonl
ENV KVCANARY_OPTIONS=incidents=/var/lib/kvcanary/incidents
