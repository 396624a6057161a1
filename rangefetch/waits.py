from rangefetch.stats import Caller as Caller  # TEMP
