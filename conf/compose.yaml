# One gateway in a container, on Linux or macOS:
#   docker compose -f conf/compose.yaml up -d
#   docker compose -f conf/compose.yaml exec gateway \
#     acpgate token --config /etc/acpgate/acpgate.toml --tenant me --subject me
name: acpgate

services:
  gateway:
    build:
      context: ..
      dockerfile: conf/Dockerfile
    # For Docker's socket, whose group differs from host to host. Sandboxes do not run as root.
    user: "0:0"
    restart: unless-stopped
    ports:
      # There is no TLS, so it must stay on loopback.
      - 127.0.0.1:8080:8080
    # Each is passed on only if it is set.
    environment:
      - ANTHROPIC_API_KEY
      - GEMINI_API_KEY
      - OPENAI_API_KEY
    volumes:
      - /var/run/docker.sock:/var/run/docker.sock
      - ./compose.toml:/etc/acpgate/acpgate.toml:ro
      # Not a folder of the host's: on macOS, sockets do not work in those.
      - data:/data

volumes:
  data:
