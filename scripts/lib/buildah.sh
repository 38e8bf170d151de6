# shellcheck shell=bash

# Builds in a storage folder of its own, which leaves the host's images and settings alone.
build_archive() ( # CONTAINERFILE CONTEXT TAG ARCHIVE
  storage=$(mktemp -d "$4.XXXXXX")
  trap 'rm -rf "$storage"' EXIT
  echo '{"default": [{"type": "insecureAcceptAnything"}]}' >"$storage/policy.json"
  TMPDIR=$storage buildah --root "$storage/root" --runroot "$storage/run" --storage-driver vfs \
    bud --quiet --isolation chroot --format docker --signature-policy "$storage/policy.json" \
    --file "$1" --tag "docker-archive:$storage/image.tar:docker.io/library/$3" "$2" >/dev/null
  mv "$storage/image.tar" "$4"
)
