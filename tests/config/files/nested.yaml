data_plane:
  hierarchical_stage:
    shared_tpool_size: "4"
    hierarchy:
      - type: "file_system"
        subtype: "posix"
        block_size: "max"
        max_storage_size: "118111600640"
        prefix: "/nvme/copies/"
      - type: "file_system"
        subtype: "posix"
        block_size: "max"
        prefix: "/usr/share"
  handlers:
    control_policy: "solo_placement"
workspace: "/logs"
