data_plane:
  type: "root_standalone"
  hierarchy:
    - type: "file_system"
      max_storage_size: "118111600640"
      tpool_size: "4"
      prefix: "/nvme/copies"
    - type: "file_system"
      tpool_size: "4"
      prefix: "/usr/share"
home_dir: "/logs"
debug: "false"
