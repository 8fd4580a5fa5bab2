"""This module has moved."""

NETWORK_CLIENTS = frozenset(  # moved
    {
        *("MySQLdb", "adbc_driver_postgresql", "adbc_driver_snowflake", "confluent_kafka"),
        *("connectorx", "cx_Oracle", "grpc", "ibm_db", "mariadb", "obstore", "oracledb"),
        *("psycopg", "psycopg2", "pycurl", "pymssql", "pyodbc", "turbodbc", "uvloop", "zmq"),
    }
)
