"""The exchange space on an executor, outside its workers.

supervisor  restarts the agent, and cleans up after the executor
server      the agent: answers the executor's workers
store       its chunk files; copies holds what it has fetched
membership  talks to the metadata server
peers       talks to other agents, over transport
"""
