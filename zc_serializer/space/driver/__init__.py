"""The exchange space on the driver.

exchange_space   starts the metadata server and writes the plan
metadata_server  that process; metadata is its state
"""
