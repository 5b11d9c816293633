"""The labels, annotations, names and ports that users see. All of them are API."""

POOL_LABEL = "kvpool.io/pool"

CONTAINERS_ANNOTATION = "kvpool.io/containers"
SIZE_ANNOTATION = "kvpool.io/size"
ROLE_ANNOTATION = "kvpool.io/role"
INJECTED_ANNOTATION = "kvpool.io/injected"
NO_ROOM_ANNOTATION = "kvpool.io/no-room"
NO_DISK_ANNOTATION = "kvpool.io/no-disk"

SIDECAR = "kvpool"
INSTALLER = "kvpool-install"
PATH_RECORDER = "kvpool-path-"  # and a number
DISK_VOLUME = "kvpool-disk"

NAME_LABEL = "app.kubernetes.io/name"
INSTANCE_LABEL = "app.kubernetes.io/instance"
METASERVER = "kvpool-metaserver"
OPERATOR = "kvpool-operator"

ADMIN_PORT_NAME = "kvpool-admin"
GRPC_PORT_NAME = "kvpool-grpc"
METASERVER_ADMIN_PORT = 7470
METASERVER_GRPC_PORT = 7471
