"""TPC-H Q1, Q3, Q6 and Q10 with the specification's validation values, as RDD programs and as SQL.

Each program takes `table(name)`, an RDD of rows split into strings. Like a careful user's, it
filters and projects before it joins.
"""

from collections.abc import Callable
from operator import add
from typing import Any, NamedTuple

Table = Callable[[str], Any]


def q1(table: Table) -> list[Any]:
    def measures(row: list[str]) -> Any:
        price, discount = float(row[5]), float(row[6])
        net = price * (1 - discount)
        charge = net * (1 + float(row[7]))
        return (row[8], row[9]), (float(row[4]), price, net, charge, discount, 1)

    shipped = table("lineitem").filter(lambda row: row[10] <= "1998-09-02")
    sums = shipped.map(measures).reduceByKey(lambda a, b: tuple(map(add, a, b)))
    return [
        (*key, quantity, price, net, charge, quantity / n, price / n, discount / n, n)
        for key, (quantity, price, net, charge, discount, n) in sorted(sums.collect())
    ]


def _revenue_by_order(row: list[str]) -> tuple[int, float]:
    return int(row[0]), float(row[5]) * (1 - float(row[6]))


def q3(table: Table) -> list[Any]:
    customers = table("customer").filter(lambda row: row[6] == "BUILDING")
    orders = table("orders").filter(lambda row: row[4] < "1995-03-15")
    items = table("lineitem").filter(lambda row: row[10] > "1995-03-15")
    return list(
        customers.map(lambda row: (int(row[0]), None))
        .join(orders.map(lambda row: (int(row[1]), (int(row[0]), row[4], int(row[7])))))
        .map(lambda joined: (joined[1][1][0], joined[1][1][1:]))
        .join(items.map(_revenue_by_order))
        .map(lambda joined: ((joined[0], *joined[1][0]), joined[1][1]))
        .reduceByKey(add)
        .map(lambda group: (group[0][0], group[1], *group[0][1:]))
        .takeOrdered(10, lambda row: (-row[1], row[2], row[0]))
    )


def q6(table: Table) -> list[Any]:
    def counts(row: list[str]) -> bool:
        in_1994 = "1994-01-01" <= row[10] < "1995-01-01"
        return in_1994 and 0.05 <= float(row[6]) <= 0.07 and float(row[4]) < 24

    discounts = table("lineitem").filter(counts).map(lambda row: float(row[5]) * float(row[6]))
    return [(discounts.sum(),)]


def q10(table: Table) -> list[Any]:
    nations = table("nation").map(lambda row: (row[0], row[1])).collectAsMap()
    orders = table("orders").filter(lambda row: "1993-10-01" <= row[4] < "1994-01-01")
    returned = table("lineitem").filter(lambda row: row[8] == "R")
    customers = table("customer").map(
        lambda row: (int(row[0]), (row[1], float(row[5]), nations[row[3]], row[2], row[4], row[7]))
    )
    return list(
        orders.map(lambda row: (int(row[0]), int(row[1])))
        .join(returned.map(_revenue_by_order))
        .values()
        .reduceByKey(add)
        .join(customers)
        .map(lambda joined: (joined[0], joined[1][1][0], joined[1][0], *joined[1][1][1:]))
        .takeOrdered(20, lambda row: (-row[2], row[0]))
    )


class Query(NamedTuple):
    program: Callable[[Table], list[Any]]
    tables: tuple[str, ...]
    sql: str


_NET = "l_extendedprice * (1 - l_discount)"
QUERIES = {
    "Q1": Query(
        q1,
        ("lineitem",),
        f"""SELECT l_returnflag, l_linestatus, sum(l_quantity), sum(l_extendedprice), sum({_NET}),
                   sum({_NET} * (1 + l_tax)), avg(l_quantity), avg(l_extendedprice),
                   avg(l_discount), count(*)
            FROM lineitem WHERE l_shipdate <= DATE '1998-12-01' - INTERVAL 90 DAY
            GROUP BY ALL ORDER BY 1, 2""",
    ),
    "Q3": Query(
        q3,
        ("customer", "orders", "lineitem"),
        f"""SELECT l_orderkey, sum({_NET}), o_orderdate::TEXT, o_shippriority
            FROM customer JOIN orders ON c_custkey = o_custkey
                          JOIN lineitem ON l_orderkey = o_orderkey
            WHERE c_mktsegment = 'BUILDING'
              AND o_orderdate < DATE '1995-03-15' AND l_shipdate > DATE '1995-03-15'
            GROUP BY ALL ORDER BY 2 DESC, 3, 1 LIMIT 10""",
    ),
    "Q6": Query(
        q6,
        ("lineitem",),
        """SELECT sum(l_extendedprice * l_discount) FROM lineitem
           WHERE year(l_shipdate) = 1994 AND l_discount BETWEEN 0.05 AND 0.07
             AND l_quantity < 24""",
    ),
    "Q10": Query(
        q10,
        ("customer", "orders", "lineitem", "nation"),
        f"""SELECT c_custkey, c_name, sum({_NET}), c_acctbal, n_name, c_address, c_phone, c_comment
            FROM customer JOIN orders ON c_custkey = o_custkey
                          JOIN lineitem ON l_orderkey = o_orderkey
                          JOIN nation ON c_nationkey = n_nationkey
            WHERE o_orderdate >= DATE '1993-10-01' AND o_orderdate < DATE '1994-01-01'
              AND l_returnflag = 'R'
            GROUP BY ALL ORDER BY 3 DESC, 1 LIMIT 20""",
    ),
}
