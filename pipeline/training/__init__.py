"""Everything that knows Keras. Only `contract` and `loading` may be imported before `loading.load_keras`."""
