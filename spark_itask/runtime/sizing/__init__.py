"""How much input the next call gets.

sizer        the interface that the scale loop asks, and what every policy shares
slow_start   the rule that scales a call from the last one, applied to the weight of records
batch_size   the same rule applied to the rows of a DataFrame
size_search  finds the quickest size among those that fit
"""
