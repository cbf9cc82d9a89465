"""Records on disk.

storage       what the modules here need of the ITask that they serve
partition     a queue of records that moves to disk
buckets       records by the hash of their key
merge_by_key  brings each key's records together again
sorted_runs   sorted runs and their merge
packed_runs   runs of keys whose values wait, still packed, to be merged
spill_file    the file below all of these
"""
