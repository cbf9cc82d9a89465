"""The exchange space: chunk files that carry a shuffle's bytes past Spark, which carries handles.

    driver -- starts --> metadata server <-- register, acquire, get_remote, release --+
                                                                                      |
    daemon -- starts --> supervisor -- starts and restarts --> agent <-- gRPC --> agent
      |                                                        ^   |
      +-- forks --> worker -- Unix socket: route, lease, fetch +   +--> recycles chunk files
                      +------ reads and writes chunk files itself

worker/, agent/ and driver/ each hold one kind of process, and do not import each other. The modules
here are what they share: the plan and the route, how chunks are named (table, executor_dirs) and
locked (chunk_file), Spark's own files (map_outputs), and how they talk and start (channel, rpc,
launch).
"""
