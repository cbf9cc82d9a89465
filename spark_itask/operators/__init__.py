"""Spark's own keyed operators as ITasks, switched on by spark.itask.operators.

    records -> map side -> shuffle -> table or sort -> downstream
                  |                        |-> REDUCE: buckets or sorted runs on disk, merged later
                  |-> REDUCE: what it has goes into the shuffle early

`patch` builds the RDDs on the driver. The other modules run in workers, and without Spark.
"""
