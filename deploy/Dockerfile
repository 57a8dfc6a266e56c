# From the repository's root: docker build -f deploy/Dockerfile -t solocron .
# Jobs need their own programs, so most users copy the one binary into their image:
#   COPY --from=solocron /usr/local/bin/solocron /usr/local/bin/
# It needs glibc 2.36 or later. For Alpine, pass Alpine images as both arguments.
ARG BUILD_IMAGE=rust:1.95-bookworm
ARG BASE_IMAGE=debian:bookworm-slim

FROM ${BUILD_IMAGE} AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --bin solocron

FROM ${BASE_IMAGE}
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /source/target/release/solocron /usr/local/bin/
USER 65532:65532
ENV SOLOCRON_CONFIG=/etc/solocron
ENTRYPOINT ["solocron"]
CMD ["run"]
