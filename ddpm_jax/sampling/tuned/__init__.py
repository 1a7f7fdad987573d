"""A few-step solver fitted to one model. λ = log(α/σ) increases during sampling."""
