"""Sign in with ChatGPT, as OpenAI offers it to open-source clients: the user's plan pays.

It follows developers.openai.com/siwc. `login` gets the first tokens through the browser, `tokens`
renews and revokes them, and `store` keeps them. Only `store` is loaded unless they are used.
"""
