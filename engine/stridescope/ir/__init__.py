"""The intermediate representation: graphs, symbolic dimensions, types and layouts."""
