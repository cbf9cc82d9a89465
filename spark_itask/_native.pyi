"""Each name has the signature and the contract of its portable twin."""

from spark_itask.operators.portable import Combiner as Combiner
from spark_itask.operators.portable import Grouper as Grouper
from spark_itask.operators.portable import join as join
from spark_itask.operators.portable import release as release
from spark_itask.operators.portable import results as results
from spark_itask.operators.portable import scatter as scatter
from spark_itask.operators.portable import sort_plain as sort_plain
from spark_itask.operators.portable import tag as tag
from spark_itask.portable import Gate as Gate
from spark_itask.portable import Merge as Merge
from spark_itask.portable import Outflow as Outflow
from spark_itask.portable import current_owner as current_owner
from spark_itask.portable import deal as deal
from spark_itask.portable import fold as fold
from spark_itask.portable import fold_packed as fold_packed
from spark_itask.portable import pack as pack
from spark_itask.portable import release_reserve as release_reserve
from spark_itask.portable import take as take
from spark_itask.portable import trim as trim
from spark_itask.portable import unpack as unpack
from spark_itask.portable import unpack_lazily as unpack_lazily
from spark_itask.portable import unwatch as unwatch
from spark_itask.portable import usage as usage
from spark_itask.portable import watch as watch
from spark_itask.portable import weigh as weigh
from spark_itask.portable import weigh_tables_with as weigh_tables_with
