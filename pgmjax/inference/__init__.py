"""The verbs, written once over blocks of factors: evidence in, labelled answers out."""
