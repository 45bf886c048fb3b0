"""DeepSpeed's API over Drawbar's. modules.py says which of DeepSpeed's names is which of these."""
