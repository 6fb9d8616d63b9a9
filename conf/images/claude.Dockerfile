# The image of the `claude` preset. `scripts/image` builds it.
ARG BASE=node:22-bookworm
FROM ${BASE}
ARG VERSION
RUN npm install --global --prefix /usr/local "@agentclientprotocol/claude-agent-acp@${VERSION}" \
    && npm cache clean --force
