"""Spark's own keyed operators as ITasks, switched on by spark.itask.operators.

    records -> map side -> shuffle -> table or sort -> downstream
                  |                        |-> REDUCE: buckets or sorted runs on disk, merged later
                  |-> REDUCE: what it has goes into the shuffle early

combining, grouping and sorting are the operators, and running has their scale loops. stored_values
keeps a large group on disk, and batching writes the shuffle when the serializer is off.
content_order gives records a repeatable order, which repartition and randomSplit need.
"""
