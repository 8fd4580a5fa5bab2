import duckdb

import stepwell as sw


@sw.step
def aggregate():
    query = "select shop, sum(price) from 'data/*.parquet' group by shop order by shop"
    return duckdb.sql(query).fetchall()


@sw.step
def total(rows):
    return sum(price for _, price in rows) + 0


@sw.pipeline
def main():
    return total(aggregate())
