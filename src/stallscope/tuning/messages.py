"""The variable that gives the plugin its table, and the log lines that the validation reads."""

TABLE_VARIABLE = "STALLSCOPE_TABLE"

PREFIX = "stallscope tuning:"
REFUSED = f"{PREFIX} the table is refused, and the defaults stay:"
CONFIRMED = f"{PREFIX} confirmed for"
NOT_FOLLOWED = f"{PREFIX} the table was not followed for"
UNUSED = f"{PREFIX} the table is not in use; its kernel has not run where it fits"
GRAPHS = f"{PREFIX} batches are padded to these tokens:"
