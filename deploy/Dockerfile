# The static executable, and the kernels that it gives to pods. `make image` builds it, with dist/ as the context.
FROM scratch
COPY flexor /flexor
COPY flexor-kernels /flexor-kernels
USER 65532:65532
ENTRYPOINT ["/flexor"]
